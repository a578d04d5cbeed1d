"""Regenerates the tables of docs/speed.md, which says how to set the peers up."""

import os
import sys

from benchmarks.common import create_parser, print_table
from benchmarks.speed import ablations, comparisons, end_to_end, interfaces, recipes
from benchmarks.speed.turns import InterleavedTimer
from benchmarks.tasks import BenchmarkTasks
from wsuic_tf.core.distribution.hardware import enable_onednn, may_have_gpu

PARTS = ("recipes", "end_to_end", "peers", "steps", "ablations", "interfaces")

if __name__ == "__main__":
    options = create_parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options.add_argument("--peer_python", default=sys.executable)
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument("--only", default="", help="A regular expression for the rows to time.")
    options.add_argument("--gpu", action="store_true", help="Runs both sides on the first GPU.")
    arguments = options.parse_args()
    if arguments.gpu and not may_have_gpu():
        options.error("--gpu needs an NVIDIA GPU, and none is visible")
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first_gpu if arguments.gpu else "-1"
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # The workers share the GPU.
    enable_onednn()
    tasks = BenchmarkTasks(arguments.shared_data, arguments.work_dir)
    timer = InterleavedTimer(
        arguments.shared_data,
        arguments.work_dir,
        arguments.rounds,
        arguments.peer_python,
        arguments.gpu,
    )
    if "recipes" in arguments.parts:
        print_table(recipes.measure_recipes(tasks, arguments.only))
    if "end_to_end" in arguments.parts:
        print_table(end_to_end.compare_end_to_end(tasks, timer, arguments.only))
    if "peers" in arguments.parts:
        print_table(comparisons.compare_with_peers(timer, arguments.only))
    if "steps" in arguments.parts:
        print_table(comparisons.compare_with_hardware(timer, arguments.only))
    if "ablations" in arguments.parts:
        print_table(ablations.measure_ablations(arguments.rounds))
    if "interfaces" in arguments.parts:
        print_table(interfaces.measure_interfaces(tasks, timer, arguments.only))
        print_table(interfaces.measure_latencies(tasks, timer))
