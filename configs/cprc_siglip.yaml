# The best recipe for few captions: those of `wsuic_siglip`'s stages, with the captions as sentences and as pairs.
inherits: supervised
use_retrieval: true
encoder: {name: google/siglip2-base-patch16-224}
captioner: {emb_dim: 256, mem_dim: 256, tie_embedding: true, keep_prob: 0.8, feature_keep_prob: 1}
decoding: {beam_size: 16, max_caption_length: 32, length_normalization_factor: 1, min_repeat_rate: 0.2}
text_decoder: {batch_size: 64, max_steps: 2000, lr: 0.006, warmup_steps: 30, weight_decay: 0.3, label_smoothing: 0.1, save_checkpoint_steps: 2000}
distillation: {keep_sentences: auto, described_repeats: 1, batch_size: 16, image_batch_size: 48, max_steps: 900, lr: 0.004, warmup_steps: 30, weight_decay: 0.3, label_smoothing: 0.1, save_checkpoint_steps: 900}
