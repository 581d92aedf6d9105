"""Annotations for GitHub Actions, which show on the lines of a pull request."""

from whyhang.model.finding import Finding, Report


def render(report: Report) -> str:
    return "".join(map(_annotation, report.findings))


def _annotation(finding: Finding) -> str:
    fields = {"title": f"whyhang {finding.kind.value}"}
    text = "\n".join(filter(None, (finding.summary, finding.evidence.why, f"fix: {finding.fix}")))
    if (cause := finding.cause) and cause.cell:  # a notebook's file has other lines than its cells
        fields, text = (
            fields | {"file": cause.file},
            f"cell {cause.cell}, line {cause.line}: {text}",
        )
    elif cause:
        fields |= {"file": cause.file, "line": str(cause.line)}
    listed = (
        f"{k}={_escaped(v).replace(':', '%3A').replace(',', '%2C')}" for k, v in fields.items()
    )
    return f"::{finding.severity.value} {','.join(listed)}::{_escaped(text)}\n"


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
