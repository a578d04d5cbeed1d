# `cprc demo`: every stage of `cprc`, sized for a few hundred synthetic scenes.
inherits: cprc
encoder: {name: timm/resnet18.a1_in1k, image_size: 128}
captioner: {emb_dim: 64, mem_dim: 64, keep_prob: 0.9, feature_keep_prob: 0.7}
validation: {use_captions: false, max_images: 100}
prediction: {classifier_width: 64, classes: labels, prediction_weight: 1}
consistency: {undescribed_batch_size: 16}
warmup: {max_steps: 500, lr: 0.008, weight_decay: 0.1, save_checkpoint_steps: 500}
cross_entropy: {max_steps: 150, lr: 0.002, save_checkpoint_steps: 150}
use_self_critical: true
self_critical: {max_steps: 50}
teacher: {beams: 8}
self_training: {max_steps: 200, save_checkpoint_steps: 200}
