"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence) with the image recipe, sized for a CPU.

torchrun --nproc_per_node 2 train.py -C cfg_fashion --fold 0
"""

from cfg_image import cfg

cfg.idx_folder = "/usr/share/datasets/fashion-mnist"  # where Debian's dataset-fashion-mnist puts the four .gz files
cfg.prepare = "prepare_fashion"
cfg.data_folder = "input/fashion"
cfg.train_df = "input/fashion/train.csv"
cfg.test_df = "input/fashion/test.csv"

cfg.backbone = "resnet10t"
cfg.backbone_args = {"stem_type": "deep", "stem_width": 16, "channels": (32, 64, 96, 96), "zero_init_last": False}
cfg.pretrained = False
cfg.in_chans = 1
cfg.img_size = (56, 56)  # twice the images' size, which the stem's stride undoes
cfg.cache_images = True

cfg.crop_scale = 1.0
cfg.label_smoothing = 0.1
cfg.tta = True

cfg.epochs = 7
cfg.eval_epochs = 4
cfg.batch_size = 64
cfg.num_workers = 0
cfg.lr = 5e-3
cfg.weight_decay = 0.2
cfg.warmup = 0.5
cfg.schedule = "linear"
