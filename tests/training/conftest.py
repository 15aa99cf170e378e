import json

import cv2
import numpy as np
import pytest

SIZE, BOX = (640, 480), (192, 128, 320, 256)


@pytest.fixture
def folder(tmp_path):
    """Sixteen black photos, each with a red parcel at `BOX`."""
    (tmp_path / "images").mkdir()
    pixels = np.zeros((*SIZE[::-1], 3), np.uint8)
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2], 2] = 255
    images = [{"id": id, "file_name": f"{id}.png", "width": SIZE[0], "height": SIZE[1]} for id in range(16)]
    for image in images:
        cv2.imwrite(str(tmp_path / "images" / image["file_name"]), pixels)
    bbox = [*BOX[:2], BOX[2] - BOX[0], BOX[3] - BOX[1]]
    annotations = [{"image_id": image["id"], "category_id": 7, "bbox": bbox} for image in images]
    coco = {"categories": [{"id": 7, "name": "parcel"}], "images": images, "annotations": annotations}
    (tmp_path / "annotations.json").write_text(json.dumps(coco))
    return tmp_path
