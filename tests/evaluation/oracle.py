"""What pycocotools makes of the same boxes."""

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def coco_document(photos, labels):
    """A photo is (file name, [(class id, (x1, y1, x2, y2), is crowd)])."""
    rows = [(number, *row) for number, (_, boxes) in enumerate(photos, 1) for row in boxes]
    annotations = [
        {"id": n, "image_id": image, "category_id": int(c) + 1, "bbox": xywh(box), "area": 1, "iscrowd": int(crowd)}
        for n, (image, c, box, crowd) in enumerate(rows, 1)
    ]
    return {
        "info": {},
        "images": [{"id": number, "file_name": name} for number, (name, _) in enumerate(photos, 1)],
        "categories": [{"id": number, "name": label} for number, label in enumerate(labels, 1)],
        "annotations": annotations,
    }


def xywh(box):
    x1, y1, x2, y2 = map(float, box)
    return [x1, y1, x2 - x1, y2 - y1]


def coco_aps(document, found):
    """(AP50, AP) for each category."""
    truth = COCO()
    truth.dataset = document
    truth.createIndex()
    results = [
        {"image_id": number, "category_id": int(class_id) + 1, "bbox": xywh(box), "score": float(score)}
        for number, boxes in enumerate(found, 1)
        for box, score, class_id in zip(boxes.boxes, boxes.confidence, boxes.class_id)
    ]
    judge = COCOeval(truth, truth.loadRes(results), "bbox")
    judge.evaluate()
    judge.accumulate()
    precision = np.moveaxis(judge.eval["precision"][..., 0, -1], -1, 0)
    return [(table[0].mean(), table.mean()) if table.min() >= 0 else (None, None) for table in precision]
