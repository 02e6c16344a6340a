#!/bin/sh
# Writes the other files here from rows.svm (seeded random rows), with LIBSVM's own programs.
set -eu
cd "$(dirname "$0")"
svm-scale -l 0 -s rows.range rows.svm > scaled
grep -E '^(7|-2) ' scaled > two
fit() {
    name=$1 data=$2 probability=$3
    shift 3
    svm-train -q -b "$probability" "$@" "$data" "$name.model"
    svm-predict -q "scaled" "$name.model" "$name.predictions"
    [ "$probability" = 0 ] || svm-predict -q -b 1 scaled "$name.model" "$name.probabilities"
}
fit c_svc scaled 1 -c 10 -g 2
fit nu_svc two 1 -s 1 -t 1 -d 2 -r 1
fit one_class scaled 0 -s 2 -t 3 -n 0.26
fit epsilon_svr scaled 0 -s 3 -t 0
fit nu_svr scaled 0 -s 4
rm scaled two
