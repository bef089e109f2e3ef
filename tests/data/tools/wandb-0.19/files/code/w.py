import sys, wandb
run = wandb.init(project="demo", config={"lr": 0.1, "model": {"width": 8}, "hf_token": "abcdefgh12345678"}, save_code=True)
run.log({"loss": 1.0})
run.finish()
