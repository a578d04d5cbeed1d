# CPRC at the paper's sizes, for COCO with 1% of its captions on a GPU. Never run at that scale.
# The paper leaves "epoch" undefined; here it is 1,000 steps. See docs/coco.md.
method: cprc
described_share: 0.01
use_warmup: false
encoder: {grid_size: 6}
captioner: {architecture: aoanet, emb_dim: 1024, mem_dim: 1024, refiner_layers: 6, heads: 8, keep_prob: 0.5}
decoding: {beam_size: 2}
validation: {max_images: 5000}
prediction: {classifier_width: 1024}
consistency: {lambda1: 0.01, lambda2: 10, tau: 0.1, views: 3, augmentation: pixels, undescribed_batch_size: 16}
batch_size: 16
clip_norm: null
clip_value: 0.1
save_checkpoint_steps: 1000
cross_entropy:
  max_steps: 40000
  lr: 0.0001
  schedule: staircase
  decay_steps: 3000
  label_smoothing: 0.2
  scheduled_sampling: 0.35
self_critical: {max_steps: 15000, lr: 0.00002, schedule: constant, baseline: greedy}
