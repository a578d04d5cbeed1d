# `wsuic demo`: every stage of `wsuic`, sized for a few hundred synthetic scenes.
inherits: wsuic
use_imagenet_concepts: false  # ImageNet has no such shapes.
encoder: {name: timm/resnet18.a1_in1k, image_size: 128}
captioner: {emb_dim: 64, mem_dim: 64, keep_prob: 0.9}
validation: {use_captions: false, max_images: 200}
classifier:
  encoder: {name: timm/resnet18.a1_in1k, image_size: 128}
  batch_size: 64
  prior_std: 10
  last_stride: 1
  cam_size: null
  cam_prototypes: false
irnet: {max_images: 300, drift_images: 128, max_steps: 200, warmup_steps: 20, lr: 0.01, crop_size: 96, rescale: [0.8, 1.2], conf_fg_thres: 0.25, conf_bg_thres: 0.1, paste_share: 0.5}
# Its relations are spatial, so the graph network needs IRNet's masks of the training images.
instances: {per_class: false, cached_nodes: false, background: 0.5, affinity_power: 20, basin_radius: 0.8, min_area: 0.01, max_instances: 6}
relations:
  encoder: {name: timm/resnet18.a1_in1k, image_size: 128}
  batch_size: 32
  max_steps: 300
  graph_width: 32
  appearance_keep_prob: 1
obj2sen: {batch_size: 64, max_steps: 500, lr: 0.01, keyword_keep_prob: 1}
pseudo_pairs: {drawn_captions: 4}
matching: {sentences_per_image: 16, hub_correction: 0}
im_caption: {batch_size: 64, matched_share: 0.5, max_steps: 400, lr: 0.005}
sentence_ae: {batch_size: 32, max_steps: 200, lr: 0.01}
sentence_gan: {batch_size: 16, max_steps: 60}
im_caption_full: {batch_size: 16, max_steps: 300, save_checkpoint_steps: 150, sample_temperature: 0.8, gen_lr: 0.002, w_obj: 4, uno_penalty: 1, relation_reward: 1, w_cider: 3, w_adv: 0.3}
teacher: {beams: 8, overuse_penalty: 0}
self_training: {batch_size: 64, max_steps: 200}
