import albumentations as A


class DropRow(A.ImageOnlyTransform):
    def get_params(self):
        return {"row": self.py_random.randrange(8)}

    def apply(self, img, row, **params):
        img = img.copy()
        img[row] = 0
        return img
