"""A notebook in memory, with tools, resources and a prompt."""

from typing import Annotated

from msgspec import Meta

from trunkline.tools import Refused, ToolType

MAX_NOTES = 1000

tools = ToolType("notes", instructions="A notebook. It is kept in memory only.")
notes: list[str] = []


@tools.tool
def add(text: Annotated[str, Meta(min_length=1, max_length=1000)]) -> str:
    """Write a note down."""
    if len(notes) >= MAX_NOTES:
        raise Refused("The notebook is full.")
    notes.append(text)
    tools.resource_updated("notes://all")
    return f"Saved as note {len(notes)}."


@tools.tool(annotations={"readOnlyHint": True})
def search(text: str = "") -> list[str]:
    """Find the notes that contain a text, or all of them."""
    return [note for note in notes if text.casefold() in note.casefold()]


@tools.resource("notes://all")
def all_notes() -> str:
    """Every note, one a line."""
    return "\n".join(notes)


@tools.resource("notes://note/{number}")
def note(number: int) -> str:
    """One note. The first is number 1."""
    if not 1 <= number <= len(notes):
        raise Refused(f"There is no note {number}.")
    return notes[number - 1]


@tools.prompt
def summarize(style: str = "brief") -> str:
    """Ask for a summary of the notes."""
    return f"Write a {style} summary of these notes:\n{all_notes()}"
