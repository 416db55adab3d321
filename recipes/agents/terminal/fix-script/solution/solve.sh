#!/bin/bash
sed -i 's/((number))/((total + number))/' total.sh
