version: 2.1

executors:
  machine:
    machine:
      image: ubuntu-2404:current

jobs:
  lint:
    docker:
      - image: python:3.14-trixie
    steps:
      - checkout
      - run: .ci/lint

  test:
    parameters:
      python:
        type: string
        default: "3.14"
      resource_class:
        type: string
        default: large
    docker:
      - image: python:<< parameters.python >>-trixie
    resource_class: << parameters.resource_class >>
    steps:
      - checkout
      - run:
          name: Install Chromium
          command: apt-get update && apt-get install -y --no-install-recommends chromium fonts-dejavu-core
      - run:
          name: Tests
          command: python3 run.py test --junitxml=results/tests.xml
      - store_test_results:
          path: results

  image:
    executor: machine
    steps:
      - checkout
      - run:
          name: Build
          command: docker build --build-arg REVISION="$CIRCLE_SHA1" --tag bidsmvpa .
      - run:
          name: The demo, as an unknown user with a read-only root and no network
          command: |
            mkdir -m 777 /tmp/demo
            docker run --rm --read-only --network none --user 12345:12345 -v /tmp/demo:/demo bidsmvpa --demo /demo
      - store_artifacts:
          path: /tmp/demo/out
          destination: reports
      - run: docker save --output image.tar bidsmvpa
      - persist_to_workspace:
          root: .
          paths: [image.tar]

  apptainer:
    executor: machine
    steps:
      - attach_workspace:
          at: .
      - run:
          name: Install Apptainer
          command: |
            sudo add-apt-repository -y ppa:apptainer/ppa
            sudo apt-get update
            sudo apt-get install -y apptainer
      - run:
          name: Convert, and run the demo
          command: |
            apptainer build bidsmvpa.sif docker-archive:image.tar
            apptainer run --cleanenv bidsmvpa.sif --demo demo
      - store_artifacts:
          path: demo/out
          destination: reports

workflows:
  all:
    jobs:
      - lint
      - test:
          name: test-x86
      - test:
          name: test-arm
          resource_class: arm.large
      - test:
          name: test-python-3-15
          python: "3.15"
      - image:
          requires: [lint, test-x86]
      - apptainer:
          requires: [image]
