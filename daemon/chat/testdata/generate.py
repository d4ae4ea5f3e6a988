"""Writes cases.jsonl: small templates, and what transformers' Jinja environment renders from them."""

import json
from datetime import datetime, tzinfo
from pathlib import Path
from unittest.mock import patch

from transformers.utils.chat_template_utils import _compile_jinja_template

CONTEXT = {
    "messages": [{"role": "system", "content": " Be brief.\n"}, {"role": "user", "content": "Héllo <b>世界</b>"}],
    "data": {"z": [1, 2.5, None, True], "a": {"k": "it's"}, "f": [1.0, 1e-7, 1e22, -0.0], "e": {}},
    "padded": "\x1c\xa0 a b \x1f\u3000",
    "wide": {"n": [2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**63, 10**40 + 1, 1e30], "s": str(2**64), "id": 2**64},
    "odd": ["q'\"\n\t\\", "\x00\x7f\xa0\u200bé😀"],
}

SOURCES = {
    "blocks trim their lines": "  {% if true %}\n  a\n  {% endif %}\nb\n\n",
    "Windows line ends": "{% if true %}\r\na\r\nb{{ 'c\r\nd' }}\r{% endif %}\r\ne\r\n",
    "generation": "a\n  {% generation %}\nb\n  {% endgeneration %}\nc {%- generation -%} d {%- endgeneration -%} e",
    "break and continue": "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i > 3 %}{% break %}{% endif %}"
    "{{ i }}{% endfor %}",
    "values print as Python's": "{{ data }} {{ missing }} {{ data.missing }} {{ none }} {{ data | string }}",
    "integers beyond int64": "{{ wide }} {{ wide | tojson }} {{ wide.id }} {{ wide.id | string }} {{ 'a' ~ wide.id }}"
    "{{ wide.id is number }} {{ wide.id is string }} {{ wide.n[1] == wide.n[4] }} {{ wide.n[3] < 0 }}",
    "escapes": "{{ odd[:1] }} {{ odd | tojson }}",
    "tojson": "{{ data | tojson }} {{ messages | tojson(indent=2) }} {{ messages | tojson(ensure_ascii=true) }}"
    "{{ data | tojson(separators=(',', ':'), sort_keys=true) }}",
    "trim": "[{{ padded | trim }}] [{{ 'xxaxx' | trim('x') }}] [{{ none | trim }}] [{{ missing | trim }}]",
    "strip": "[{{ padded.strip() }}] [{{ padded.lstrip() }}] {{ padded.split() }}",
    "string methods": "{{ messages[1].content.split('<b>')[-1].upper() }} {{ 'ab'.startswith(('x', 'a')) }}"
    "{{ 'a b'.title() }} {{ '{} {}'.format(1, 'b') }} {{ ', '.join(['a', 'b']) }}",
    "undefined is iterable": "{{ missing is iterable }} {{ none is iterable }} {{ data.x is not sequence }}"
    "{{ not data['x'] is iterable }} {{ 1 == 1 and data | length is iterable }} {{ missing | length }}",
    "filters": "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join }}"
    "{{ 'a\nb' | indent(2) }} {{ 'a ' + ' b ' | trim + ' c' }} {% filter upper | trim %} d {% endfilter %}",
    "dictsort": "{% set d = {'b': 1, 'C': 2, 'a': 3, 'B': 4} %}{% for k, v in d | dictsort %}{{ k }}{{ v }}{% endfor %}"
    "{% for k, v in d | dictsort(true, reverse=true) %}{{ k }}{% endfor %}",
    "text that looks like code": "it's x | trim {# don't #}{{ '}} a | trim is iterable' }} is iterable"
    "{% raw %}{{ a | trim }}{% endraw %} {{ ' \\' | trim ' | trim }}",
    "namespace": "{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}{% set ns.n = ns.n + loop.index %}"
    "{% endfor %}{{ ns.n }}",
    "dates": "{{ strftime_now('%d %b %Y, %B %-d|%A %e|Jan 1 Monday 100%%|%y %j %H:%M %-H %I%p %F%Z') }}",
}


class FixedClock(datetime):
    @classmethod
    def now(cls, tz: tzinfo | None = None) -> "FixedClock":
        return cls(2026, 3, 5)


def main() -> None:
    with (
        patch("transformers.utils.chat_template_utils.datetime", FixedClock),
        Path(__file__).with_name("cases.jsonl").open("w", encoding="utf-8") as out,
    ):
        for case, source in SOURCES.items():
            context = {name: value for name, value in CONTEXT.items() if name in source or name == "messages"}
            want = _compile_jinja_template(source).render(**context)
            print(json.dumps({"case": case, "source": source, "context": context, "want": want}), file=out)


if __name__ == "__main__":
    main()
