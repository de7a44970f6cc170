{reads: {class: File, path: reads.txt}, sample: liver, seeds: ["1", "2", "3"]}
