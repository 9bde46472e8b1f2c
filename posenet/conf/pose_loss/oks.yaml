name: oks
