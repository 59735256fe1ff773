name: lopo
