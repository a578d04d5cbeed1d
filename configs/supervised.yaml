# The baseline for captioned images: `cprc train` with the extra terms off.
inherits: cprc
use_self_training: false
use_warmup: false
use_self_critical: true
prediction: {prediction_weight: 0}
consistency: {lambda1: 0, lambda2: 0}
captioner: {architecture: lstm, emb_dim: 256, mem_dim: 256, keep_prob: 0.8, feature_keep_prob: 0.7}
cross_entropy: {batch_size: 64, max_steps: 1300, lr: 0.006, warmup_steps: 30, weight_decay: 0.3, save_checkpoint_steps: 650}
self_critical: {batch_size: 32, max_steps: 1000, lr: 0.001, save_checkpoint_steps: 500}
