"""`report.json`."""

import msgspec

from whyhang.model.finding import Edit, Report


def render(report: Report) -> bytes:
    document = msgspec.to_builtins(report)
    for finding, fields in zip(report.findings, document["findings"], strict=True):
        # So that `fix` reads whole, as on the terminal, to a program that knows nothing of `edits`.
        fields["fix"] = "\n".join([finding.fix, *map(_edit, finding.edits)])
    return msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n"


def _edit(edit: Edit) -> str:
    changed = [*(f"- {line}" for line in edit.old), *(f"+ {line}" for line in edit.new)]
    return "\n    ".join([f"at {edit.file}:{edit.line}", *changed])
