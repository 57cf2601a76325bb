#!/bin/sh
# A step of the image build: fill numba's cache by running every kernel.
set -eu
cd /
export NUMBA_CACHE_DIR=/opt/bidsmvpa/cache/numba
if [ "$(uname -m)" = x86_64 ]; then
    export NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=
fi

stdlib_directory=$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
python -m compileall -q "$stdlib_directory/site-packages/bidsmvpa"
python -m compileall -q -x site-packages "$stdlib_directory"

bidsmvpa --demo /tmp/demo --nprocs 1
run_analysis() { bidsmvpa /tmp/demo/bids /tmp/out participant --participant-label 01 --permutations 20 --random-runs 2 --overwrite "$@"; }
for model in lda svm ridge logistic gnb; do
    run_analysis --model "$model" --searchlight 7 --rsa
done
run_analysis --metric auc --times 0:4 --generalize --no-report
run_analysis --classes face=face,house,tool word
run_analysis --select 20 --no-report
run_analysis --encode trial_type --model boosting
run_analysis --samples lss --searchlight 7
python -c 'import bidsmvpa, nibabel, numpy
noise = nibabel.Nifti1Image(numpy.random.default_rng(0).random((11, 11, 11, 24)), numpy.eye(4))
for class_count, radius in ((2, 2), (2, 1), (3, 2)):
    bidsmvpa.searchlight(noise, numpy.arange(24) % class_count, numpy.arange(24) // class_count, radius=radius, permutations=99)'
rm -rf /tmp/demo /tmp/out
chmod -R a+rX /opt/bidsmvpa
