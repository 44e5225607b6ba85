# Each section declares what one C file adds to the module.
