"""Have optimum-intel export the tests' tiny models that see images, and record the graphs.

    python workflows/record_image_exports.py MODEL...

optimum-intel 2.2 wants transformers 4.57 for idefics3 and qwen3_vl, 5.2 for qwen3_5 and gemma3, and 5.5 for Gemma 4.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

from optimum.exporters.openvino import main_export
from optimum.intel import OVConfig

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import seeing

if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            source = seeing.write_checkpoint(Path(scratch, "source"), seeing.exportable(name))
            folder = Path(scratch, "export")
            options = {"task": "image-text-to-text", "library_name": "transformers"}
            main_export(str(source), folder, ov_config=OVConfig(dtype="fp32"), **options)
            with zipfile.ZipFile(seeing.export_of(name), "w", zipfile.ZIP_LZMA) as archive:
                for file in [folder / "config.json", *sorted(folder.glob("*_model.*"))]:
                    archive.write(file, file.name)
