"""The Python in the docs, for tests that run it."""

import re

CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def code_of(markdown: str, addresses: dict[str, str]) -> str:
    """Its Python blocks as one program, with a real address for each one that is shown."""
    code = "\n".join(CODE.findall(markdown))
    for shown, real in addresses.items():
        code = code.replace(shown, real)
    return code


def sections_of(markdown: str) -> dict[str, str]:
    """The text under each second-level heading."""
    _, *parts = re.split(r"^## (.*)", markdown, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))
