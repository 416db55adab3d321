#!/bin/bash
total() { timeout 5 bash total.sh "$@"; }
[[ $(total 1 2 3) == 6 && $(total 40 -3) == 37 && $(total) == 0 ]]
reward=$(($? == 0))
rm -rf /logs/verifier/reward.*  # the script under test could have written one
echo "$reward" >/logs/verifier/reward.txt
