# WS-UIC at the paper's sizes, for COCO and Visual Genome on GPUs. Never run at that scale.
# Where the paper is silent, the values are those of Feng et al., IRNet and ws-vrd. Step counts
# stand for their epochs on Visual Genome's 108,000 images. See docs/coco.md.
method: wsuic
captioner: {emb_dim: 512, mem_dim: 512, keep_prob: 0.8, image_input: first_step, tie_embedding: true}
validation: {max_images: 5000}
schedule: constant
save_checkpoint_steps: 2000
save_summary_steps: 100
concepts: {trust_labels: false}
classifier:
  encoder: {name: timm/resnet50.tv_in1k}
  trainable_stages: 2
  last_stride: 1
  standardise: false
  crop_size: 512
  longest_side: 640
  cam_scales: [1.0, 0.5, 1.5, 2.0]
  cam_mirror: true
  threshold: 0.881  # A logit of 2.
  batch_size: 16
  max_steps: 34000
  optimizer: sgd
  schedule: polynomial
  lr: 1.0
  backbone_lr: 0.1
  weight_decay: 0.0001
  clip_norm: null
irnet:
  max_images: null
  conf_fg_thres: 0.3
  conf_bg_thres: 0.05
  refine_distance: 50
  refine_colour: 5
  crop_size: 512
  rescale: [0.5, 1.5]
  pair_radius: 10
  displacement_softness: 0
  boundary_width: 32
  displacement_width: 256
  batch_size: 32
  max_steps: 10000
  warmup_steps: 0
  optimizer: sgd
  schedule: polynomial
  lr: 0.1
  displacement_lr: 1.0
  weight_decay: 0.0001
  clip_norm: null
instances:
  basin_radius: 2.5
  max_seeds: 64
  walk_steps: 256
  max_instances: 10
  node_size: 7
  node_channels: 64
relations:
  graph_width: 256
  graph_keep_prob: 1.0
  scene_node: false
  pooled_share: 0
  threshold: 0.7
  batch_size: 256
  max_steps: 15000
  lr: 0.001
  weight_decay: 0.00001
obj2sen: {batch_size: 512, max_steps: 35000, lr: 0.001}
im_caption: {batch_size: 512, captions_per_image: 1, max_steps: 18000, lr: 0.001}
sentence_ae: {batch_size: 512, max_steps: 65000, lr: 0.001}
sentence_gan: {batch_size: 512, max_steps: 30000, samples: 1, baseline: greedy}
im_caption_full: {batch_size: 512, max_steps: 50000, samples: 1, baseline: greedy, gen_lr: 0.00001, dis_lr: 0.00001}
self_training: {batch_size: 512, captions_per_image: 1, max_steps: 10000, lr: 0.0001}
