import torch
from torch.nn.utils.rnn import pad_sequence


class CustomDataset(torch.utils.data.Dataset):
    """An item is an essay, and gives a row for each of its sentences."""

    vocab = ("<pad>", "good", "bad", "very", "dull")

    def __init__(self, df, cfg, aug=None, mode="train"):
        self.df = df.groupby("essay_id", sort=False)
        self.essay_ids = df["essay_id"].unique()

    def __len__(self):
        return len(self.essay_ids)

    def __getitem__(self, idx):
        return [
            (row.sentence_id, torch.tensor([self.vocab.index(w) for w in row.text.split()]), getattr(row, "grade", 0))
            for row in self.df.get_group(self.essay_ids[idx]).itertuples()
        ]


def collate(essays):
    names, tokens, grades = zip(*(sentence for essay in essays for sentence in essay), strict=True)
    return list(names), pad_sequence(tokens, batch_first=True), torch.tensor(grades)


tr_collate_fn = val_collate_fn = collate


def batch_to_device(batch, device):
    return {"names": batch[0], "input_ids": batch[1].to(device), "target": batch[2].to(device)}
