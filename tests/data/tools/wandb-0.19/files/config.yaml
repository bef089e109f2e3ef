wandb_version: 1

lr:
  desc: null
  value: 0.1
model:
  desc: null
  value:
    width: 8
hf_token:
  desc: null
  value: abcdefgh12345678
_wandb:
  desc: null
  value:
    cli_version: 0.19.11
