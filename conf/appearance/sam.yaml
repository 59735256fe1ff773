name: sam
shape_components: 8
texture_components: 8
components: 13
# Bukar's Eq. 10 joins the scores as they are.
balance: false
