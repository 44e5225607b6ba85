"""Running notebooks in a real kernel. As a program, it saves the outputs of the examples: all, or those named."""

import asyncio
import html
import re
import sys
import sysconfig
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.programs import ROOT

NOTEBOOKS = sorted((ROOT / "examples" / "notebooks").glob("*.ipynb"))
_WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(path):
    """The notebook with fresh outputs. A cell may fail only if it is tagged `raises-exception`."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as directory:
        client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
        asyncio.run(client.async_execute(cwd=directory))
    widgets = notebook.metadata.pop("widgets", {})
    for output in outputs(notebook):
        if _WIDGET in output.get("data", {}):
            output.data = {"text/plain": _bar_as_text(*widgets.values(), output.data[_WIDGET]["model_id"])}
    return notebook


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def text_of(outputs):
    """All that these outputs say, without colours."""
    parts = [o.get("text") or o.get("data", {}).get("text/plain") or "\n".join(o.get("traceback", [])) for o in outputs]
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(parts))


def _bar_as_text(widgets, model):
    """Viewers without a kernel would show a progress bar as it was at its start."""
    children = widgets["state"][model]["state"]["children"]
    left, bar, right = (widgets["state"][child.removeprefix("IPY_MODEL_")]["state"] for child in children)
    filled = "\u2588" * round(20 * bar["value"] / bar["max"])
    return html.unescape(f"{left['value']}|{filled:20}|{right['value']}").replace("\u2007", " ")


def save(notebook, path):
    """Tracebacks name files, whose directories mean nothing to a reader."""
    text = re.sub(r"[\w./-]*/ipykernel_\d+/\d+\.py", "<cell>", nbformat.writes(notebook))
    for directory in (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(ROOT)):
        text = text.replace(f"{directory}/", "").replace(f"{directory}/".replace(str(Path.home()), "~", 1), "")
    path.write_text(text + "\n")


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        print(path.name, flush=True)
        save(execute(path), path)
