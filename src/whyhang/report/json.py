"""`report.json`."""

import msgspec
from msgspec.structs import replace

from whyhang.model.finding import Edit, Report


def render(report: Report) -> bytes:
    bare = tuple(replace(finding, overview=None) for finding in report.findings)
    document = msgspec.to_builtins(replace(report, findings=bare))
    for finding, fields in zip(report.findings, document["findings"], strict=True):
        del fields["overview"]
        # So that `fix` reads whole, as on the terminal, to a program that knows nothing of `edits`.
        fields["fix"] = "\n".join([finding.fix, *map(_edit, finding.edits)])
    return msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n"


def _edit(edit: Edit) -> str:
    changed = [*(f"- {line}" for line in edit.old), *(f"+ {line}" for line in edit.new)]
    return "\n    ".join([f"at {edit.file}:{edit.line}", *changed])
