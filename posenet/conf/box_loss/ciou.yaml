name: ciou
