name: appearance
# In years. The paper gives none, so it is selected inside each training set.
threshold: [3, 6, 12]
clusters: 7
least_photos: 30
soft: false
