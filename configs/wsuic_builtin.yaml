# The model that comes with the package: `wsuic_siglip`, distilled so that it holds no sentence.
inherits: wsuic_siglip
distillation: {keep_sentences: false, batch_size: 16, image_batch_size: 48, max_steps: 1200, lr: 0.003, save_checkpoint_steps: 1200}
