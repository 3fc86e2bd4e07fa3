"""Writes the catalog's dimensions.json from its models.json."""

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
        source = BundledSource(KnownModel(name, entry=name, quantization=None))
        fields = asdict(read_dimensions(source))
        del fields["name"], fields["quantization"]
        lines.append(f" {json.dumps(name)}: {json.dumps(fields, separators=(',', ':'))}")
    path = Path(catalog.__file__).with_name("dimensions.json")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
