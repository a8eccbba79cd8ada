"""`muskox data`."""

import json
import warnings
from pathlib import Path
from typing import Annotated

from muskox.cli.flags import Changes, argument, option, switch
from muskox.errors import MuskoxWarning


def data(
    source: Annotated[str, argument("PATH", "Whatever `train --data` takes.")],
    changes: Changes = None,
    out: Annotated[Path, option("FILE", "The page with the contact sheet.")] = Path(
        "contact-sheet.html"
    ),
    as_json: Annotated[bool, switch("--json", "Print it all as JSON.")] = False,
) -> None:
    """Show how data will be read: classes, sites, groups and pixels. It trains nothing."""
    from muskox.config import recipes

    given = recipes.load(None, recipes.parse_assignments(changes or []) | {"data.source": source})

    from muskox import events, files, plugin_loader
    from muskox.cli import terminal
    from muskox.report import page, writer
    from muskox.training import data_preview

    target = writer.check_target(out)
    try:
        with (
            events.shown(True),
            plugin_loader.permit(plugin_loader.list_plugins(given)),
            warnings.catch_warnings(record=True, action="always", category=MuskoxWarning) as caught,
        ):
            sheet = data_preview.preview(given)
    finally:
        texts = list(dict.fromkeys(str(w.message) for w in caught if w.category is MuskoxWarning))
        for text in texts:
            events.warn(text)
    files.write(target, page.render_data(sheet, texts), private=True)
    found = sheet.plain() | {"warnings": texts, "contact_sheet": str(target)}
    print(json.dumps(found, indent=2) if as_json else terminal.format_data(sheet, target))
