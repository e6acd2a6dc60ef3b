# shellcheck shell=bash

[[ $1 != remove ]] || set_drop_in_aside
