"""The names and scales of training metrics."""

from wsuic_tf.core.metrics.display import format_metrics, scale_metrics


def test_cider_and_consensus_are_scaled_and_selection_score_is_hidden():
    metrics = {"step": 1000, "score": 3.157, "CIDEr": 3.157, "consensus": 0.5, "distinct": 0.5812}
    assert format_metrics(metrics) == "step 1,000, CIDEr-D 315.7, consensus 50.0, distinct 0.581"
    assert scale_metrics({"val/score": 1.5, "val/CIDEr": 1.5}) == {"val/CIDEr-D": 150}
