"""A result in a notebook: its numbers as a table, and its figure."""

import jinja2

from mechtest.core import Attachment, printable
from mechtest.figures.drawing import png_uri

_TEMPLATE = """<div><b>{{ title }}</b>
{% for table in tables if table %}<table><tr>{% for column in table["columns"] %}<th>{{ column }}</th>{% endfor %}</tr>
{% for row in table["rows"] %}<tr>{% for value in row %}<td>{{ printable(value) }}</td>{% endfor %}</tr>{% endfor %}
</table>{% endfor %}
{% if picture %}<img src="{{ picture }}" alt="{{ title }}" style="display: block; max-width: 100%">{% endif %}
</div>"""


def html(title: str, attachment: Attachment | None, row: dict[str, object]) -> str:
    table = attachment if attachment and attachment["kind"] == "table" else None
    picture = png_uri(attachment) if attachment and not table else None
    values = [f"{value:.3g}" if isinstance(value, float) else value for value in row.values()]
    tables = [{"columns": list(row), "rows": [values]} if row else None, table]
    return jinja2.Template(_TEMPLATE, autoescape=True).render(
        title=title, tables=tables, picture=picture, printable=printable
    )
