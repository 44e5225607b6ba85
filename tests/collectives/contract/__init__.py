"""What every backend and transport must do. Each `check_*` runs on every rank; `test_contract.py` starts them."""
