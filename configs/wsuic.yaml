# WS-UIC's networks and every stage, with our additions; sized for thousands of images on a CPU.
method: wsuic
use_imagenet_concepts: true
use_matching: true
use_teacher: true
captioner: {emb_dim: 192, mem_dim: 192, keep_prob: 0.85, feature_keep_prob: 0.7}
decoding: {length_normalization_factor: 0.7, min_repeat_rate: 0.1}
validation: {max_images: 500}
classifier: {cam_size: 384, cam_prototypes: true}
irnet: {max_images: 160, drift_images: 16, max_steps: 120, warmup_steps: 10, lr: 0.03, crop_size: 128, rescale: [0.6, 1.0], conf_fg_thres: 0.5, conf_bg_thres: 0.3}
instances: {per_class: true, cached_nodes: true, background: 0.45, basin_radius: 2.5, min_area: 0.002, max_instances: 10}
relations: {graph_width: 128, appearance_keep_prob: 0.5}
obj2sen: {batch_size: 64, max_steps: 500, lr: 0.008, warmup_steps: 30, weight_decay: 0.1, keyword_keep_prob: 0.7, relation_keywords: true, save_checkpoint_steps: 500}
pseudo_pairs: {drawn_captions: 2, mention_rate: 1, word_temperature: 0.6}
matching: {by: concepts, sampled: true, sentences_per_image: 64, weight_temperature: 0.7, temperature: 0.7, hub_correction: 0.5}
im_caption: {batch_size: 96, captions_per_image: 1, matched_share: 0.9, max_steps: 800, lr: 0.006, warmup_steps: 30, weight_decay: 0.3, save_checkpoint_steps: 400}
sentence_ae: {batch_size: 48, max_steps: 150, lr: 0.006, warmup_steps: 20, save_checkpoint_steps: 500}
sentence_gan: {batch_size: 24, samples: 2, max_steps: 50, gen_lr: 0.0002, dis_lr: 0.001}
im_caption_full:
  batch_size: 32
  samples: 4
  sample_temperature: 0.5
  max_steps: 200
  warmup_steps: 20
  beta_1: 0.9
  w_cider: 5
  w_obj: 1
  uno_penalty: 2
  w_adv: 0.05
  w_mse: 20
  w_sentence: 0.1
  gen_lr: 0.0004
  dis_lr: 0.0003
  save_checkpoint_steps: 100
teacher: {beams: 16, kept_captions: 1, overuse_penalty: 0.6, absence_penalty: 0.3}
self_training: {batch_size: 96, captions_per_image: 1, max_steps: 400, lr: 0.003, warmup_steps: 20, weight_decay: 0.1, save_checkpoint_steps: 200}
