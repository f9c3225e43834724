"""A hook for MkDocs: the README is the site's first page."""

import re
from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    page = re.sub(r'(]\(|src=")docs/', r"\1", readme)
    files.append(File.generated(config, "index.md", content=page))
    return files
