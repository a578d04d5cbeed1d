# AoANet with CPRC, then self-training; sized for thousands of images on a CPU.
method: cprc
use_self_critical: false
use_self_training: true
captioner: {architecture: aoanet, emb_dim: 128, mem_dim: 128, refiner_layers: 1, heads: 4, keep_prob: 0.85, feature_keep_prob: 0.4}
decoding: {length_normalization_factor: 0.7, min_repeat_rate: 0.1}
prediction: {prediction_weight: 0.1, classifier_width: 256, classes: words, word_classes: 200, sentence_embedding: words}
consistency: {lambda1: 0.04, lambda2: 1, word_samples: 2, undescribed_batch_size: 16}
warmup: {batch_size: 48, captions_per_image: 2, max_steps: 500, lr: 0.006, warmup_steps: 30, weight_decay: 0.5, label_smoothing: 0.1, save_checkpoint_steps: 500}
cross_entropy: {batch_size: 16, captions_per_image: 2, max_steps: 200, lr: 0.0003, warmup_steps: 10, weight_decay: 0.5, label_smoothing: 0.1, save_checkpoint_steps: 200}
self_critical: {batch_size: 16, samples: 4, sample_temperature: 0.4, max_steps: 100, lr: 0.0002, warmup_steps: 20, save_checkpoint_steps: 100}
teacher: {beams: 16, neighbors: 32}
self_training: {feature_keep_prob: 0.8, batch_size: 64, captions_per_image: 1, max_steps: 800, lr: 0.004, warmup_steps: 30, weight_decay: 0.3, label_smoothing: 0.1, save_checkpoint_steps: 800}
