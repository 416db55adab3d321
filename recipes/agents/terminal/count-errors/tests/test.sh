#!/bin/bash
if [[ -f count.txt && $(cat count.txt) == 3 ]]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
