class Base:
    optimizer = "adamw"
    schedule = None
    lr = "5e-2"
    epochs = 4
    batch_size = 8
    num_workers = 0
    mixed_precision = False
    val_df = None
    resume = True


class CFG(Base):
    dataset = "ds_1"
    model = "mdl_1"
    post_process_pipeline = "pp_1"
    metric = "auc"
    train_df = "input/train.csv"
    test_df = "input/test.csv"
    sample_submission = "input/sample_submission.csv"
    id_col = "pump"
    target_cols = ("broken",)
    sensors = ("heat", "noise")


cfg = CFG()
