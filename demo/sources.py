"""Two sources that come with every Python: its library's docstrings, and its language reference."""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path


def docstrings() -> Iterator[dict[str, str]]:
    """What each public function does. The modules are parsed and not imported, since some act on import."""
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
                if 20 < len(summary) < 400:
                    call = f"{file.stem}.{node.name}({ast.unparse(node.args)})"
                    yield {"question": f"What does {call} do?", "answer": summary}


def reference() -> Iterator[dict[str, str]]:
    """The prose paragraphs of what `help()` shows for the language's topics."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    for paragraph in dict.fromkeys(paragraphs):
        if 150 < len(paragraph) < 600 and paragraph[0].isupper() and paragraph.endswith("."):
            yield {"text": paragraph}
