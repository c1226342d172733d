import albumentations as A
from augmentations import DropRow
from cfg_1 import cfg

cfg.epochs = 3
cfg.warmup = 0.5
cfg.mixup = 0.5
cfg.train_aug = A.Compose(
    [
        A.RandomCrop(8, 8),
        A.HorizontalFlip(p=0.5),
        A.OneOf([A.RandomBrightnessContrast(), A.GaussNoise(std_range=(0.02, 0.05))], p=1.0),
        DropRow(p=0.5),
    ]
)
