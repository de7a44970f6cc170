reference: {class: File, path: reference.txt}
