from cfg_1 import cfg

cfg.test_df = "input/test.csv"
cfg.create_submission = True
