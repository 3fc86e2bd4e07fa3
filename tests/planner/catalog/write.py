"""Writes catalogue/dimensions.json from catalogue/models.json."""

import json
from dataclasses import asdict
from pathlib import Path

from outsize.checkpoint.bundled import BundledSource
from outsize.model.dimensions import read_dimensions
from outsize.planner import catalog
from outsize.planner.catalog.models import KnownModel, known_names


def main():
    lines = []
    for name in known_names():
        fields = asdict(read_dimensions(BundledSource(KnownModel(name, name, None))))
        del fields["name"], fields["quantization"]
        lines.append(f" {json.dumps(name)}: {json.dumps(fields, separators=(',', ':'))}")
    Path(catalog.__file__).with_name("dimensions.json").write_text(
        "{\n" + ",\n".join(lines) + "\n}\n"
    )


if __name__ == "__main__":
    main()
