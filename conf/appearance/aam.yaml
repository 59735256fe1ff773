name: aam
shape_components: 30
texture_components: 60
components: 22
balance: true
