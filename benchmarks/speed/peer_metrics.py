"""The metrics benchmark for pycocoevalcap: a worker, or a command that takes two COCO files."""

import sys

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
from pycocotools.coco import COCO

from benchmarks.speed import work

Captions = dict[int, list[dict[str, str]]]


def score_captions(references: Captions, results: Captions) -> object:
    tokenized = [PTBTokenizer().tokenize(captions) for captions in (references, results)]
    return [metric.compute_score(*tokenized) for metric in (Bleu(4), Rouge(), Cider())]


def build_metrics_run(arguments: work.WorkerArguments) -> work.Run:
    images = [
        [{"caption": text} for text in texts]
        for texts in work.read_scored_captions(arguments.shared_data)
    ]
    references = {index: image[1:] for index, image in enumerate(images)}
    results = {index: image[:1] for index, image in enumerate(images)}
    return lambda: score_captions(references, results)


if __name__ == "__main__":
    if sys.argv[1] == "metrics":
        work.serve_timings({"metrics": build_metrics_run})
    else:
        coco = COCO(sys.argv[2])
        score_captions(coco.imgToAnns, coco.loadRes(sys.argv[1]).imgToAnns)
