project('squares', 'cuda', 'cpp')

add_project_arguments('-arch=sm_80', '-rdc=true', language: 'cuda')
add_project_link_arguments('-arch=sm_80', '-cudart=shared', language: 'cuda')
executable('app', 'main.cpp', 'sum.cu', 'square.cu', link_language: 'cuda')
