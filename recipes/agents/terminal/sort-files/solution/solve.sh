#!/bin/bash
mkdir tables notes && mv *.csv tables && mv *.md notes
