#!/bin/bash
grep -c '^[0-9:]* ERROR' server.txt >count.txt
